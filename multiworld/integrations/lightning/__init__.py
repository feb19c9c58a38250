"""`ElasticStrategy`, with which a Lightning `Trainer` survives deaths and admits newcomers."""

from multiworld._extras import require_extra as _require_extra

_require_extra("lightning", "lightning", needed_by="ElasticStrategy")

from multiworld.integrations.lightning._strategy import ElasticStrategy  # noqa: E402

__all__ = ["ElasticStrategy"]
