# Ray with ray-bpe and its S3 driver, for the head and the workers. From the repository's root:
#   docker build --file cluster/Dockerfile --tag REGISTRY/ray-bpe:0.2.0 .
ARG RAY_VERSION=2.61.0
FROM rayproject/ray:${RAY_VERSION}-py311-cpu

ARG RAY_VERSION
# Any of s3, gcs, azure and hf, separated by commas.
ARG EXTRAS=s3

WORKDIR /home/ray/ray-bpe
COPY --chown=ray pyproject.toml README.md LICENSE ./
COPY --chown=ray ray_bpe ray_bpe

# Naming Ray's version keeps pip from replacing the image's own.
# pip is given the checkout, which has no version to pin.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "ray[default]==${RAY_VERSION}" ".[${EXTRAS}]"

# The image holds every kernel, so no node compiles, whatever its CPU, user or home folder.
ENV RAY_BPE_CACHE=/opt/ray_bpe/kernels
# hadolint ignore=DL3066
USER root
RUN mkdir -p "${RAY_BPE_CACHE}" && chown ray "${RAY_BPE_CACHE}"
# hadolint ignore=DL3066
USER ray
RUN ray-bpe warm

WORKDIR /home/ray
