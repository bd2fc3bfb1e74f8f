import os


def pretend_cards(folder, *lines):
    """An environment in which nvidia-smi reports these lines."""
    (script := folder / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
    script.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
