from support.release_fixtures import (  # noqa: F401
    cleared_ci_identity,
    git_repository,
    key_files,
    signed_artifact,
    signer,
    trust_config,
)
