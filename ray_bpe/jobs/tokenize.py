"""This module runs `ray-bpe tokenize`, which writes a corpus as shards of token ids."""

import logging
from functools import partial

from ray_bpe.errors import ConfigError
from ray_bpe.formats.reading import read_model
from ray_bpe.jobs import kernel_plans
from ray_bpe.jobs.publishing import check_writable
from ray_bpe.jobs.session import allowance_of, announce, inputs_of, running
from ray_bpe.logs import plural, size_text
from ray_bpe.runtime.pool import patiently
from ray_bpe.runtime.progress import Progress
from ray_bpe.settings.config import Config
from ray_bpe.settings.specs import TokenizeOptions
from ray_bpe.settings.vocabulary import parse_special_ids
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.lease import Lease
from ray_bpe.storage.location import Location
from ray_bpe.token_shards.folder import ShardFolder, own_files
from ray_bpe.token_shards.manifest import Manifest
from ray_bpe.token_shards.plan import Listed, Plan
from ray_bpe.token_shards.worker import Outcome, TokenizingWorker

log = logging.getLogger(__name__)


def run_tokenize(tokenizer_url: str, config: Config) -> Manifest:
    """Make the shards that are missing or damaged, and return what `manifest.json` then says."""
    config.require("output", "layout")
    announce(config)
    kernel_plans.prepare_to_tokenize()
    root = Location.of(config.output or "", config.output_storage_options)
    with Progress().reporting_to(root) as progress:
        plan = _plan(tokenizer_url, config, root)
        check_writable(root)
        folder = ShardFolder(root, plan.fingerprint)
        with Lease(root).held() as lease:
            folder.claim({task.name: task.fingerprint for task in plan.tasks}, config.overwrite)
            progress.publish()
            outcomes = _make_shards(plan, folder, config, progress)
            manifest = plan.manifest([outcome.receipt for outcome in outcomes])
            lease.check()
            patiently(lambda: folder.finish(manifest))
    files = sum(len(shard.files) for shard in manifest.shards)
    if found := files - sum(outcome.stored_files for outcome in outcomes):
        log.info(
            "%s of %s were there already, and are intact.", f"{found:,}", plural(files, "file")
        )
    log.info(
        "%s holds %s of %s, in %s.",
        *(root, plural(manifest.tokens, "token"), plural(manifest.documents, "document")),
        plural(len(manifest.shards), "shard"),
    )
    return manifest


def _plan(tokenizer_url: str, config: Config, root: Location) -> Plan:
    if config.no_eos and config.eos_token:
        raise ConfigError("both eos_token and no_eos are set: keep one")
    if config.split_size:
        log.info("split_size has no effect here: the work is divided by --shard-size.")
    sources = _list_sources(config, root)
    model = read_model(
        Location.of(tokenizer_url, config.input_storage_options),
        pattern=config.given_recipe,
        specials=config.special_tokens,
        special_ids=parse_special_ids(config.special_token_ids),
    )
    kernel_plans.prepare_to_scan(model.recipe)
    options = config.options(TokenizeOptions)
    return Plan(redact(tokenizer_url), model, sources, options, config.eos_token)


def _list_sources(config: Config, root: Location) -> list[Listed]:
    """A training config serves, unless it asks for less than the whole of a source."""
    inputs, sources = inputs_of(config), config.all_sources()
    if not sources:
        raise ConfigError("there is no input: name files, or set sources in the config file")
    for source in sources:
        if not source.paths:
            raise ConfigError(f"the source {source.name!r} has no paths: add them")
        if source.max_bytes:
            raise ConfigError(
                f"the source {source.name!r} has max_bytes, but tokenize reads whole files: "
                "remove it, or name fewer files"
            )
    if config.temperature or any(s.weight is not None or s.share for s in sources):
        log.warning("A mix applies only to training: each document is written once.")
    listed = [(source, inputs.files_of(source, own_files(root))) for source in sources]
    inputs.check_fields_apply(listed)
    files = [file for _, files in listed for file in files]
    kernel_plans.prepare_to_read(files)
    log.info("Reading %s, %s.", plural(len(files), "file"), size_text(sum(f.size for f in files)))
    return [Listed(source.name, files, inputs.reading_of(source)) for source, files in listed]


def _make_shards(
    plan: Plan, folder: ShardFolder, config: Config, progress: Progress
) -> list[Outcome]:
    """Return the outcome of each task, in the plan's order."""
    tasks, outcomes, bytes_done = plan.tasks, dict[int, Outcome](), 0

    def done(_: object, number: int, outcome: Outcome) -> None:
        nonlocal bytes_done
        outcomes[number] = outcome
        bytes_done += tasks[number].split.stored_bytes
        progress.update(bytes_done)

    make = partial(TokenizingWorker, plan.rules, plan.packing, folder, allowance_of(config))
    with running(config, progress, make, len(tasks)) as pool:
        progress.begin("tokenizing", sum(task.split.stored_bytes for task in tasks))
        pool.run(
            range(len(tasks)),
            lambda worker, number: worker.call(TokenizingWorker.make, tasks[number]),
            done,
            lambda number: tasks[number].split.description,
        )
    return [outcomes[number] for number in range(len(tasks))]
