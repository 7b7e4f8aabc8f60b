"""November's profiles, which narrow the list of tools and grant nothing."""

SELECT = "select_profiles"
LIST = "list_profiles"
# Names the profiles for one request, with commas between them.
HEADER = "X-DuckBrain-Profiles"
# An empty header would leave the daemon's own selection in force. A name that no profile has hides nothing.
NONE = "(no profile)"
