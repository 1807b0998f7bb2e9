"""`ray-bpe tokenize`: a corpus as shards of token ids. Only missing or damaged ones are made."""

from collections.abc import Sequence
from functools import partial

from ray_bpe.corpus.sources import list_whole_sources
from ray_bpe.formats.reading import read_given
from ray_bpe.jobs.lifecycle import Job
from ray_bpe.logs import log, plural
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.settings.specs import TokenizeSpec
from ray_bpe.storage import own_files
from ray_bpe.storage.commit import Output
from ray_bpe.storage.location import Location
from ray_bpe.token_shards.folder import Manifest, ShardFolder
from ray_bpe.token_shards.plan import Plan
from ray_bpe.token_shards.worker import Outcome, TokenizingWorker


class Tokenize(Job[TokenizeSpec, list[Outcome], Manifest]):
    def status_folder(self) -> Location:
        return self.to_write(self.spec.output)

    def plan(self) -> Sequence[Output]:
        spec, root = self.spec, self.to_write(self.spec.output)
        if spec.split_size:
            log.info("split_size has no effect here: the work is divided by --shard-size.")
        sources = list_whole_sources(spec, spec.all_sources(), own_files.SHARDS.below(root))
        if spec.temperature or any(s.weight is not None or s.share for s in spec.sources):
            log.warning("A mix applies only to training: each document is written once.")
        self._plan = Plan(spec, read_given(self.to_read(spec.tokenizer), spec), sources)
        self._output = ShardFolder(root, spec.overwrite, self._plan.fingerprint)
        return [self._output]

    def work(self) -> list[Outcome]:
        """Return the outcome of each split, in the plan's order."""
        plan, tasks = self._plan, self._plan.tasks
        self._folder = folder = self.until_the_end.enter_context(self._output.held())
        self._output.claim(folder, {task.name: task.fingerprint for task in tasks})
        make = partial(TokenizingWorker, plan.rules, plan.packing, folder, self.allowance)
        with self.workers(make, len(tasks)) as pool:
            self.progress.begin("tokenizing", sum(task.stored_bytes for task in tasks))
            replies = run_tasks(pool, TokenizingWorker.make, tasks, self.progress)
            outcomes = {reply.task.name: reply.result for reply in replies}
        return [outcomes[task.name] for task in tasks]

    def commit(self, made: list[Outcome]) -> Manifest:
        manifest = self._plan.manifest([outcome.receipt for outcome in made])
        self._output.publish(self._folder, manifest, [task.name for task in self._plan.tasks])
        files = sum(len(shard.files) for shard in manifest.shards)
        if found := files - sum(outcome.stored_files for outcome in made):
            log.info("%s of %s were there, and are intact.", f"{found:,}", plural(files, "file"))
        log.info(
            "%s holds %s of %s, in %s.",
            *(self._folder, plural(manifest.tokens, "token")),
            *(plural(manifest.documents, "document"), plural(len(manifest.shards), "shard")),
        )
        return manifest
