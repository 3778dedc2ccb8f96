from typing import Any

import click

from verify.cli.verify_release import add_verification_parameters, format_verified_release, verify_release_from_options
from verify.release.publish import ARTIFACT_PLACEHOLDER, ARTIFACT_VARIABLE, has_artifact_reference, publish_release


@click.command("publish")
@add_verification_parameters
@click.argument("arguments", nargs=-1, required=True, metavar="-- COMMAND...")
def command(arguments: tuple[str, ...], **options: Any) -> int:
    """Run COMMAND only if ARTIFACT passes verify-release.

    In COMMAND, {artifact} names a private copy of the verified bytes, as does the variable VERIFY_SOUL_ARTIFACT. No
    shell is used. The exit status is COMMAND's.
    """
    release = verify_release_from_options(**options)
    click.echo(format_verified_release(release), err=True)  # standard output is reserved for the command
    if not has_artifact_reference(arguments):
        click.echo(
            f"The command has no {ARTIFACT_PLACEHOLDER}; only the file at ${ARTIFACT_VARIABLE} is verified.", err=True
        )
    return publish_release(release, arguments)
