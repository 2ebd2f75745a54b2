FROM python:3.14-slim

# The CPU build of torch by default. For GPUs: --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0

WORKDIR /src
COPY constraints.txt ./
RUN pip install --index-url "$TORCH_INDEX" "$(grep '^torch==' constraints.txt)"
COPY . .
# TensorBoard reads S3 through boto3.
RUN pip install --constraint constraints.txt . boto3 && useradd --uid 1000 --create-home bidray

USER 1000
WORKDIR /home/bidray
CMD ["bidray", "--help"]
