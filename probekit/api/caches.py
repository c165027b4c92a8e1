"""Looking after the cache of states."""

from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, suggest
from probekit.store.cache import default_cache_dir
from probekit.store.cache_upkeep import compact_caches, list_caches, remove_caches, verify_caches


def cache(
    action: str = "list", *names: str, cache_dir: str | Path | None = None, damaged: bool = False
) -> list[Any]:
    """List, verify, compact or remove caches, as `probekit cache` does.

    Args:
        action: "list", "verify", "compact" or "remove".
        *names: the caches' folders. With none, the first three act on all, and "remove" on none.
        cache_dir: unset, $PROBEKIT_CACHE or ./caches.
        damaged: remove only the shards that were set aside as damaged, in every cache unless some are named.

    Returns:
        A record for each cache, with the fields that the command's JSON has.

    Example:
        [each.name for each in probekit.cache("list")]
    """
    root = Path(cache_dir) if cache_dir else default_cache_dir()
    if action == "remove":
        return remove_caches(root, names, damaged_only=damaged) if names or damaged else []
    actions: dict[str, Any] = {"list": list_caches, "verify": verify_caches, "compact": compact_caches}
    if action not in actions:
        raise ProbekitError(f"There is no action {action!r}. {suggest(action, [*actions, 'remove'])}")
    return actions[action](root, names)
