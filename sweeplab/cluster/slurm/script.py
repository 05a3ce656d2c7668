"""A stage's sbatch script, which submitit writes and submits.

The script starts our worker by a command line. submitit's usual way, a pickle that is put in place after
sbatch has answered, would leave a job that cannot run if the submitting command died in between.
"""

import contextlib
import io
import shlex
import sys
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from sweeplab.cluster.backend import NoAnswer
from sweeplab.cluster.slurm import scheduler
from sweeplab.cluster.slurm.site import Site
from sweeplab.cluster.slurm.sizing import flags
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.logs import worker_log
from sweeplab.sweep.submission import Submission

WARNING_SECONDS = 90  # Before the time limit. SLURM may send it up to a minute earlier still.


class Script(submitit.SlurmExecutor):
    """`after` names the jobs that must have ended first, and `module` what runs on each node."""

    def __init__(
        self,
        folder: Folder,
        submission: Submission,
        stage: str,
        after: list[str],
        module: str = "sweeplab.cluster.slurm.job",
    ) -> None:
        work, site = submission.allocation or submission.work[stage], Site.model_validate(submission.options.site)
        self._name = submission.job_name(stage)
        log = worker_log(folder, submission.number, stage, "%a" if work.workers > 1 else 0)
        super().__init__(log.parent)
        self._flags = flags(work, site) | {"output": log}
        if work.workers > 1:
            self._flags["array"] = f"0-{work.workers - 1}"
        code = shlex.quote(str(folder.code / submission.code))
        self.update_parameters(
            job_name=self._name,
            # afterany, since one failed parent must not hold back the children of the others.
            dependency=":".join(["afterany", *after]) if after else None,
            additional_parameters=self._flags,
            signal_delay_s=min(WARNING_SECONDS, 15 * (work.minutes or WARNING_SECONDS)),
            stderr_to_stdout=True,
            setup=[*site.setup, f"export PYTHONSAFEPATH=1 PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}}"],
            use_srun=False,
            **dict.fromkeys(["time", "wckey"]),  # submitit would send its own defaults.
        )
        srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL", f"--cpus-per-task={self._flags['cpus-per-task']}"]
        worker = [sys.executable, "-u", "-m", module, folder.root, submission.number, stage]
        self._command = shlex.join(map(str, [*srun, *worker]))

    @classmethod
    def affinity(cls) -> int:
        return 2  # A script can be shown where there is no SLURM.

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [*scheduler.prefix(self._flags), "sbatch", str(submission_file_path)]

    def text(self) -> str:
        return self._make_submission_file_text(self._command, "")

    def queue(self) -> str:
        """Returns the id of the job. Raises NoAnswer."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # It prints what it also raises.
                return self._submit_command(self._command).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            with contextlib.suppress(NoAnswer):  # A slow controller queues the job after sbatch has given up.
                for job in scheduler.live_jobs([self._name]):
                    return job.id
            raise NoAnswer("; ".join(str(error).splitlines()) or "sbatch did not answer") from None
