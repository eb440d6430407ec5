import sys
from pathlib import Path

from histozoo_qupath.menu.dispatch import handle_request

sys.exit(handle_request(Path(sys.argv[1])))
