# NeMo's image with this package in it. In a checkout, with the name of NeMo's image 26.08 on NGC:
#   docker build --build-arg NEMO_IMAGE=... --file deploy/Dockerfile --tag nemo-sdc .
ARG NEMO_IMAGE
FROM ${NEMO_IMAGE}

COPY pyproject.toml setup.py README.md /opt/megatron_sdc/
COPY megatron_sdc /opt/megatron_sdc/megatron_sdc
COPY deploy /opt/megatron_sdc/deploy
COPY examples /opt/megatron_sdc/examples
COPY launch_scripts /opt/megatron_sdc/launch_scripts
COPY patches /opt/megatron_sdc/patches
COPY studies /opt/megatron_sdc/studies
# /opt/venv has no pip of its own, so the system's installs into it. The image has all dependencies.
RUN pip --python /opt/venv/bin/python install --no-deps --no-build-isolation /opt/megatron_sdc
