"""For setup.sh: print the URL of vLLM's own CPU wheel. Its name holds a glibc version, which varies."""

import json
import platform
import sys
import urllib.request


def pick(release: dict, machine: str) -> str:
    for asset in release["assets"]:
        if "+cpu" in asset["name"] and "linux" in asset["name"] and asset["name"].endswith(f"{machine}.whl"):
            return asset["browser_download_url"]
    raise LookupError(f"the release has no CPU wheel for {machine}")


if __name__ == "__main__":
    url = f"https://api.github.com/repos/vllm-project/vllm/releases/tags/v{sys.argv[1]}"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            print(pick(json.load(response), platform.machine()))
    except (OSError, LookupError) as error:
        sys.exit(
            f"error: cannot find vLLM's CPU wheel ({error}). Name one: VLLM_CPU_WHEEL=path-or-URL scripts/setup.sh"
        )
