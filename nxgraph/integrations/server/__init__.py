"""An OpenAI-compatible HTTP API for a loaded model: see docs/serving.md."""

from nxgraph.errors import Error

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
except ImportError as error:
    raise Error(f"serving needs {error.name}: pip install 'nxgraph[serve]'") from None

from nxgraph.integrations.server.app import create_app
from nxgraph.integrations.server.limits import Limits

__all__ = ["Limits", "create_app"]
