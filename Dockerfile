# Runs as an ordinary user and needs no privileges: where user namespaces are denied, the gate uses Landlock.
# Debian 13 for its gcc 14. The AddressSanitizer of gcc 12 often fails to start where vm.mmap_rnd_bits is 32, and a
# container may not turn address randomisation off.
FROM python:3.15-slim-trixie

# For `toolchain = "zig"`: --build-arg EXTRAS=zig
ARG EXTRAS=""

COPY . /usr/src/verify-soul-contract
RUN /usr/src/verify-soul-contract/scripts/setup install /opt/verify-soul-contract $EXTRAS \
    && ln -s /opt/verify-soul-contract/bin/verify-soul-contract /usr/local/bin/ \
    && rm -rf /var/lib/apt/lists/* /root/.cache \
    && useradd --uid 1000 --create-home gate \
    && install -d -o gate -g gate /repo

USER 1000:1000
WORKDIR /repo
ENTRYPOINT ["verify-soul-contract"]
