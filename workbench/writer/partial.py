"""A half-written checkpoint, with a journal from which a later run goes on.

The journal holds a checksum of each finished job. A later run trusts only the bytes that still match, so
nothing has to be synced to disk, and even a power cut loses no more than what it damaged.
"""

import shutil
import zlib
from pathlib import Path

from workbench.errors import WorkbenchError, explaining_full_disk
from workbench.runtime.distributed import Ranks
from workbench.targets.container import TensorSpec
from workbench.util.files import list_folder
from workbench.writer.plan import Job, WritePlan

WORK = ".work"


class PartialCheckpoint:
    def __init__(self, folder: Path, plan: WritePlan, identity: str, ranks: Ranks) -> None:
        """Whatever a run of another `identity` has left in `folder` is dropped."""
        self.folder, self._plan = folder, plan
        mark, self._journal = folder / WORK / identity, folder / WORK / f"{ranks.rank}.log"
        if ranks.first:
            self._lay_out(mark)
        ranks.wait()
        if not ranks.all(mark.exists()):
            raise WorkbenchError(f"Not every rank sees {folder.parent}. Put --out on a file system that all share.")
        lines = (line.split() for log in mark.parent.glob("*.log") for line in log.read_bytes().splitlines())
        self._checksums = {words[0]: words[1] for words in lines if len(words) == 2}

    def _lay_out(self, mark: Path) -> None:
        if not mark.exists():
            shutil.rmtree(self.folder)
        for file in set(list_folder(self.folder)) - self._plan.files.headers.keys():
            (self.folder / file).unlink(missing_ok=True)  # macOS deletes a `._` file with its owner.
        for file, size in self._plan.files.sizes.items():
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / file).touch()
            with (self.folder / file).open("r+b") as stream:
                stream.write(self._plan.files.headers[file])
                stream.truncate(size)
        mark.parent.mkdir(exist_ok=True)
        mark.touch()

    def write(self, job: Job, spec: TensorSpec, data: memoryview) -> None:
        file, starts, size = self._plan.place(job, spec)
        assert len(data) == len(starts) * size, spec
        with explaining_full_disk(self.folder), (self.folder / file).open("r+b") as stream:
            for number, start in enumerate(starts):
                stream.seek(start)
                stream.write(data[number * size : (number + 1) * size])

    def note(self, job: Job, checksum: int) -> None:
        with explaining_full_disk(self.folder), self._journal.open("ab") as journal:
            journal.write(b"\n%d %d" % (job.number, checksum))

    def holds(self, job: Job) -> bool:
        if (noted := self._checksums.get(b"%d" % job.number)) is None:
            return False
        checksum = 0
        for spec in job.specs:
            file, starts, size = self._plan.place(job, spec)
            with (self.folder / file).open("rb") as stream:
                for start in starts:
                    stream.seek(start)
                    checksum = zlib.crc32(stream.read(size), checksum)
        return noted == b"%d" % checksum
