"""Identity tokens and CLI options for the mock Sigstore server."""

import time

import jwt

IDENTITY = "https://ci.example/soul/release.yml@refs/heads/main"
ISSUER = "https://issuer.example"
TOKEN_LIFETIME_SECONDS = 3600


def make_identity_token(**overrides):
    issued_at = int(time.time())
    claims = {
        "sub": IDENTITY,
        "iss": ISSUER,
        "aud": "sigstore",
        "iat": issued_at,
        "exp": issued_at + TOKEN_LIFETIME_SECONDS,
    }
    return jwt.encode(claims | overrides, jwt.Key.load("the mock checks no token's signature", "HS256"))


def make_identity_options(trust_config, identity=IDENTITY):
    return ["--identity", identity, "--issuer", ISSUER, "--trust-config", trust_config]
