"""Execute notebooks and store their outputs: `python notebooks/run.py [NOTEBOOK...]`.

With no names, it runs them all. A notebook that fails is left as it was.
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
# Importing tqdm in a kernel warns that it has no widgets, which no notebook here uses.
_QUIET = {"PYTHONWARNINGS": "ignore:IProgress not found"}
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook with this Python, in an empty folder, and return it with its outputs."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=800, record_timing=False, coalesce_streams=True)
    manager = client.create_kernel_manager()
    # A user's own kernel named python3 may belong to another environment.
    manager.kernel_spec.argv[0] = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        if os.name == "posix":  # sockets in a private folder, rather than a port
            manager.transport, manager.ip = "ipc", f"{folder}/kernel"
        client.execute(cwd=folder, env=os.environ | _QUIET, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(_METADATA)
    return notebook


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        print(path.name, flush=True)
        nbformat.write(execute(path), path)
