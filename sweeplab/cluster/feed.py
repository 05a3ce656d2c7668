"""The attempts that one worker makes: which trials it claims, and what each one starts from."""

import itertools
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from sweeplab.sweep.checkpoints import Checkpoint, sealed
from sweeplab.sweep.claims import Claim, Claims
from sweeplab.sweep.context import Attempt
from sweeplab.sweep.folder import Folder, listed
from sweeplab.sweep.ledger import Ledger
from sweeplab.sweep.submission import Stage, Submission, Work

CLAIM_SECONDS = 2  # The work in a claim. Less would make more files; more would balance workers worse.
LEAST_CLAIMS = 200  # So that no worker is left alone with a stretch of the grid that turns out slow.
ROWS_AT_ONCE = 4096


def _claims(claims: Claims, worker: int, work: Work) -> Iterator[Claim]:
    """This worker's claims from before a requeue, then new ones sized by how fast the last one went."""
    yield from [claim for claim in claims.read() if claim.worker == worker]
    size = work.count if work.workers == 1 else work.slots
    while claim := claims.take(worker, size, work.count):
        started = time.monotonic()
        yield claim
        at_this_pace = int(size * CLAIM_SECONDS / (time.monotonic() - started))
        fair_share = (work.count - claims.end) // (2 * work.workers)
        size = max(1, min(max(min(at_this_pace, work.count // LEAST_CLAIMS), work.slots), 4 * size, fair_share))


def _checkpoint(folder: Folder, submission: int, trial: str, stage: Stage) -> Checkpoint | None:
    world_size = stage.resources.world_size

    def name(damaged: Path) -> None:
        folder.add_note(submission, f"{damaged} was damaged, so that checkpoint's work is done again.")

    for checkpoint in sealed(folder, trial, name):
        if checkpoint.world_size != world_size and not stage.elastic:
            folder.add_note(submission, f"Checkpoints of {checkpoint.world_size} ranks were not used on {world_size}.")
        elif damaged := checkpoint.damaged_file(folder):
            name(damaged)
        else:
            return checkpoint
    return None


def attempts(ledger: Ledger, submission: Submission, name: str, worker: int) -> Iterator[Attempt]:
    folder, stage, work = ledger.folder, submission.stages[name], submission.work[name]
    trials = folder.trials(work.trials, ["trial_id", "trial_parent", "trial_params"])
    parent_params = {}
    if stage.after:
        parents = folder.trials(submission.stages[stage.after].trials, ["trial_id", "trial_params"])
        parent_params = dict(zip(parents["trial_id"].to_pylist(), parents["trial_params"].to_pylist(), strict=True))
    with_checkpoints = set(listed(folder.checkpoints))
    # A job that was taken for dead, such as one that sbatch queued after its command was killed, yields its trials.
    later = (
        theirs for each in folder.submissions() if each.number > submission.number for theirs in each.work.values()
    )
    taken_over = {trial for theirs in later for trial in folder.trial_ids(theirs.trials)}
    prefix, serials = f"s{submission.number}-{secrets.token_hex(4)}", itertools.count(1)

    for claim in _claims(Claims(folder, submission.number, name), worker, work):
        for batch in trials[claim.start : claim.stop].to_batches(ROWS_AT_ONCE):
            for trial, parent, params in zip(*batch.to_pydict().values(), strict=True):
                failure = ledger.failures.get(trial)
                if trial in ledger.done or trial in taken_over or (failure and failure.submission >= submission.number):
                    continue
                attempt = Attempt(trial, f"{prefix}-{next(serials)}", params)
                if parent is not None:
                    done = ledger.done.get(parent)
                    # A later submission that redid the parent has taken over its children too.
                    if done is None or done.submission > submission.number:
                        continue
                    artifacts = folder.root / ledger.artifacts.get(parent, folder.artifacts(parent, "none"))
                    attempt = attempt._replace(parent_params=parent_params[parent], parent_artifacts=artifacts)
                if trial in with_checkpoints:
                    checkpoint = _checkpoint(folder, submission.number, trial, stage)
                    attempt = attempt._replace(checkpoint=checkpoint)
                yield attempt
