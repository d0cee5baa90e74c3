"""The server that tests' processes fork from. A process has one, so it imports what all need."""

import multiprocessing

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        *("pytest", "psycopg", "alembic.command", "tests.faults.sites"),
        *("torch._dynamo", "torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2"),
        *(f"sqlalchemy.dialects.{name}" for name in ("sqlite", "postgresql")),
        *("httpcore", "anyio._backends._asyncio", "uvicorn.protocols.http.h11_impl"),
        *("tensorkeep.api.registry", "tensorkeep.training.start", "tensorkeep.backend.http.client"),
        *(f"tensorkeep.integrations.{name}" for name in ("dcp", "lightning", "transformers")),
    ]
)
