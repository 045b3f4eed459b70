# docker build -t profd .
# `make image` builds the same from this file without Docker, with this machine as the `built` stage.

FROM docker.io/mambaorg/micromamba:2 AS micromamba

FROM docker.io/library/rust:1.95-bookworm AS built
COPY --from=micromamba /bin/micromamba /usr/local/bin/
WORKDIR /source
COPY . .
RUN make image-root && mv target/release/packages/root/image /image

FROM scratch
COPY --from=built /image /
ENV PATH=/usr/bin
WORKDIR /tmp
ENTRYPOINT ["/usr/bin/profd"]
