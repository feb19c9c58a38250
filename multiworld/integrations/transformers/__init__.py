"""A Hugging Face `Trainer` whose run goes on while replicas fail and join."""

from multiworld._extras import require_extra as _require_extra

_require_extra("transformers", "transformers", "accelerate", needed_by="ElasticTrainer")

from multiworld.integrations.transformers._trainer import ElasticTrainer  # noqa: E402

__all__ = ["ElasticTrainer"]
