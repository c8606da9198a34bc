"""Stands in for the Cookbook's `model_info` module, which knows only the models that Tinker hosts."""

__all__ = ["get_recommended_renderer_name"]


def get_recommended_renderer_name(model_name: str) -> str:
    """Returns a name for `get_renderer`. It is the same for every model, since each is rendered by its own template."""
    return "chat_template"
