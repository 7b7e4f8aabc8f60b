"""What can happen to DuckBrain's folder."""

import json
import shutil


class Disasters:
    def __init__(self, brain, weather):
        self._brain, self._weather = brain, weather
        self._backups = []

    def _files(self):
        files = (each for each in sorted(self._brain.root.rglob("*.json*")))
        return {each: each.read_bytes() for each in files}

    def _leave(self, files):
        for folder in self._brain.root.iterdir():
            shutil.rmtree(folder)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        # Its cache goes by the files' times, which are too coarse for a virtual clock.
        self._brain.store._chunks.clear()

    def back_up(self):
        self._backups.append(self._files())
        return f"backup {len(self._backups)} is taken"

    def lose_lines(self):
        """Any of them, records and tombstones alike."""
        files, share, lost = self._files(), self._weather.choice([0.15, 0.4]), []
        for path in (each for each in files if each.suffix == ".jsonl"):
            lines = files[path].splitlines(keepends=True)
            gone = [line for line in lines if self._weather.random() < share]
            files[path] = b"".join(line for line in lines if line not in gone)
            lost += ("{action} {id}".format_map(json.loads(line)) for line in gone)
        self._leave(files)
        return f"DuckBrain loses {lost}"

    def roll_back(self):
        """Each file that DuckBrain appends to loses its end, as at a power cut."""
        files, count = self._files(), self._weather.randint(1, 4)
        for path in (each for each in files if each.name == "current.jsonl"):
            files[path] = b"".join(files[path].splitlines(keepends=True)[:-count])
        self._leave(files)
        return f"DuckBrain's files lose their last {count} lines"

    def empty(self):
        self._leave({})
        return "DuckBrain's store is emptied"

    def put_backup_in_place(self):
        """Instead of the folder, or copied over it."""
        number, is_over = self._weather.randrange(len(self._backups)), self._weather.random() < 0.3
        self._leave((self._files() if is_over else {}) | self._backups[number])
        return f"backup {number + 1} is {'copied over the store' if is_over else 'put in place'}"
