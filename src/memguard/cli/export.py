"""``memguard export``: the plan that a run learned."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from memguard.cli.destination import checked_renewal
from memguard.cli.output import JsonFlag, complain, one_line_errors, print_json
from memguard.formats.files import atomic_write
from memguard.log import plain


def export(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="The guard's dump_dir, its parent, or one run log.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The plan file. By default, plan.json beside the logs.")
    ] = None,
    as_json: JsonFlag = False,
    run: Annotated[int | None, typer.Option(min=1, help="This one of the folder's runs, counted from 1.")] = None,
) -> None:
    """Write the batch sizes that a run learned: for a sampler's plan=, and as bucket sizes for NeMo and Lhotse."""
    from memguard.formats.plan import BINS, SIZES, TOKENS, is_plan_file
    from memguard.formats.runlog import log_paths
    from memguard.tools.export import learned_plan

    with one_line_errors():
        document = learned_plan(path, run, complain)
        output = checked_renewal(output or log_paths(path)[0].parent / "plan.json", "a plan", is_plan_file)
        with atomic_write(output) as draft:
            draft.write_text(json.dumps(document, indent=2) + "\n")
    if as_json:
        print_json(document)
        return
    console = Console(soft_wrap=True)
    settings = document.get("nemo") or {key: document[key] for key in (BINS, SIZES)}
    use = "put these in NeMo's train_ds" if document.get("nemo") else "use these fixed sizes"
    console.print(plain(f"# Wrote {output}. Pass it to the sampler as plan=, or {use}:", "dim"))
    for key, value in settings.items():
        console.print(plain(f"{key}: {json.dumps(value)}"))
    console.print(plain("# NeMo leaves out an example that is past the last bin.", "dim"))
    if any(document[TOKENS]) and not isinstance(settings[BINS][0], list):
        unit = "tokens" if document.get("counts_token_ids") else "characters, or what tokens_fn counts"
        console.print(plain(f"# The sizes hold up to these numbers of {unit}: {document[TOKENS]}", "dim"))
