# One image for the migration, the server, the scheduler, the dashboard and MLflow.
FROM python:3.11-slim AS build

# Nothing here uses a GPU. Give the index of PyTorch's CPU wheels to save several GB.
ARG PIP_EXTRA_INDEX_URL
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m venv /opt/tensorkeep \
    && /opt/tensorkeep/bin/pip install --constraint constraints.txt ".[postgres,s3,server]"

FROM python:3.11-slim

# curl is for the health checks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home tensorkeep \
    && install --directory --owner tensorkeep /data
COPY --from=build /opt/tensorkeep /opt/tensorkeep
ENV PATH=/opt/tensorkeep/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    TENSORKEEP_CACHE=/data/cache
USER 10001
WORKDIR /data
EXPOSE 8000
CMD ["tensorkeep", "serve", "--host", "0.0.0.0"]
