"""CPU and memory for the added containers, fitted to what their namespace allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from piton_operator.names import Object

DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


@dataclass(frozen=True)
class NamespaceLimits:
    limit_ranges: Sequence[Object] = ()
    quotas: Sequence[Object] = ()

    def fit(self, resources: Object, *, cpu_limit: str) -> Object:
        """The nearest resources that are allowed. `cpu_limit` is used if one is demanded."""
        requests, limits = (dict(resources.get(key, {})) for key in ("requests", "limits"))
        if self._bounds("maxLimitRequestRatio", "cpu") or (
            self._quota_counts("limits.cpu") and not self._bounds("default", "cpu")
        ):
            limits.setdefault("cpu", cpu_limit)
        for name in ("cpu", "memory"):
            for amounts in (requests, limits):
                if name in amounts:
                    at_least = max([amounts[name], *self._bounds("min", name)], key=parse_quantity)
                    amounts[name] = min([at_least, *self._bounds("max", name)], key=parse_quantity)
            # Without a limit of its own, the container gets the LimitRange's default.
            ceilings = [limits[name]] if name in limits else self._bounds("default", name)
            if name in requests and ceilings:
                limit = min(ceilings, key=parse_quantity)
                requests[name] = self._fit_request(name, requests[name], limit)
        fitted = {"requests": requests, "limits": limits}
        return resources | {key: amounts for key, amounts in fitted.items() if amounts}

    def _fit_request(self, name: str, request: str, limit: str) -> str:
        floors = [request]
        for ratio in self._bounds("maxLimitRequestRatio", name):
            least = parse_quantity(limit) / parse_quantity(ratio)
            floors.append(f"{math.ceil(least * 1000)}m" if name == "cpu" else str(math.ceil(least)))
        return min(max(floors, key=parse_quantity), limit, key=parse_quantity)

    def _bounds(self, field: str, name: str) -> list[str]:
        items = [item for each in self.limit_ranges for item in each["spec"].get("limits") or []]
        return [
            item[field][name]
            for item in items
            if item["type"] == "Container" and name in item.get(field, {})
        ]

    def _quota_counts(self, name: str) -> bool:
        return any(name in quota["spec"].get("hard", {}) for quota in self.quotas)
