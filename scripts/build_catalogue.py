"""Write the index of first-party models and the manual's gallery: python scripts/build_catalogue.py [--run [NAME ...]]

Run this with all plugins of the repository installed, after any change to a shipped model. With --run, it also runs the
models on the gallery's sample image, which renews their pictures and their measured speeds.
"""

import json
from pathlib import Path
from typing import Any

from histozoo.zoo.first_party import CORE_PROVIDER, INDEX_PATH
from histozoo.zoo.models import MEASURED_FIELDS, list_plugin_entries
from histozoo.zoo.registry import Registry

ROOT = Path(__file__).resolve().parents[1]
PROVIDERS = {CORE_PROVIDER, *(f"histozoo-{path.parent.name}" for path in ROOT.glob("plugins/*/pyproject.toml"))}


def build_index(measurements: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the index of the installed first-party plugins, with the `measurements` of each model by its name."""
    entries = [
        entry | {field: measurements.get(entry["name"], {}).get(field) for field in MEASURED_FIELDS}
        for entry in list_plugin_entries()
        if entry["provider"] in PROVIDERS
    ]
    providers = {
        index.category: {
            name: provider
            for name, provider in sorted(index.providers.items())
            if provider in PROVIDERS - {CORE_PROVIDER}
        }
        for index in Registry().component_indexes
    }
    return {"providers": providers, "models": sorted(entries, key=lambda entry: entry["name"])}


if __name__ == "__main__":
    INDEX_PATH.write_text(json.dumps(build_index({}), indent=1) + "\n", encoding="utf-8", newline="\n")
