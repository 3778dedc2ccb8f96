from pathlib import Path

import click

from verify.base.text import escape_for_terminal, format_count
from verify.contract.load import load_contract
from verify.contract.lock import pin_runtime


@click.command("pin")
@click.pass_obj
def command(contract_file: Path) -> None:
    """Write the lock: the runtime's version, each file's SHA-256, and zig's version if it is used."""
    contract = load_contract(contract_file)
    lock = pin_runtime(contract)
    description = f"{format_count(len(lock.files), 'file')} of {lock.version}"
    if lock.ziglang:
        description += f" and ziglang {lock.ziglang}"
    click.echo(escape_for_terminal(f"Pinned {description} in {contract.lock_file.name}"))
