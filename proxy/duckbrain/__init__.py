"""All that the project knows about DuckBrain. `docs/duckbrain.md` lists the behaviours relied on."""
