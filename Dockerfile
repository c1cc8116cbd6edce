# docker build -t gavel .                         for the CPU
# docker build -t gavel:cuda --target cuda .      for NVIDIA GPUs of compute capability 8.0 or later

ARG CUDA_VERSION=13.0.0

FROM rust:1.95-bookworm AS toolchain

FROM toolchain AS build-cpu
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,id=gavel-cpu,target=/src/target \
    cargo install --locked --path . --root /out

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build-cuda
COPY --from=toolchain /usr/local/rustup /usr/local/rustup
COPY --from=toolchain /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
# Kernels for 8.0 run on every later GPU too.
ARG CUDA_COMPUTE_CAP=80
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,id=gavel-cuda,target=/src/target \
    NVCC=/src/scripts/nvcc-lean cargo install --locked --path . --root /out --features cuda

# What the two images share, but for their settings: an image cannot inherit those from a second parent.
FROM toolchain AS files
COPY LICENSE /files/usr/share/doc/gavel/
RUN install -D -m 644 /etc/ssl/certs/ca-certificates.crt /files/etc/ssl/certs/ca-certificates.crt \
    && install -d -o 10001 -g 10001 /files/cache

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda
COPY --from=files /files /
COPY --from=build-cuda /out/bin /usr/local/bin
ENV GAVEL_HOST=0.0.0.0 HF_HOME=/cache CUDA_CACHE_PATH=/cache/cuda
USER 10001:10001
VOLUME /cache
EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=15m --retries=12 CMD ["gavel", "status"]
ENTRYPOINT ["gavel"]
CMD ["serve"]

FROM debian:bookworm-slim AS cpu
COPY --from=files /files /
COPY --from=build-cpu /out/bin /usr/local/bin
ENV GAVEL_HOST=0.0.0.0 HF_HOME=/cache
USER 10001:10001
VOLUME /cache
EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=15m --retries=12 CMD ["gavel", "status"]
ENTRYPOINT ["gavel"]
CMD ["serve"]
