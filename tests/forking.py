"""The server that tests' processes fork from. A process has one, started when first needed."""

import multiprocessing

_MODULES = [
    *("pytest", "psycopg", "alembic.command", "tests.faults.sites"),
    *(f"sqlalchemy.dialects.{name}" for name in ("sqlite", "postgresql")),
    *("httpcore", "anyio._backends._asyncio", "uvicorn.protocols.http.h11_impl"),
    *("tensorkeep.api.registry", "tensorkeep.training.start", "tensorkeep.backend.http.client"),
]
_FRAMEWORKS = [
    *("torch._dynamo", "torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2"),
    *(f"tensorkeep.integrations.{name}" for name in ("dcp", "lightning", "transformers")),
]
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(_MODULES)


def preload_frameworks():
    """They take long to import, and make each fork slower, so only their own tests ask for it."""
    context.set_forkserver_preload(_MODULES + _FRAMEWORKS)
