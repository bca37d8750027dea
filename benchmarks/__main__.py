import pkgutil
import subprocess
import sys
from importlib import import_module

import benchmarks

found = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.name.startswith("_")]
runnable = [name for name in found if hasattr(import_module(f"benchmarks.{name}"), "main")]
if unknown := set(sys.argv[1:]) - set(runnable):
    sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(runnable)}.")
failed = []
for name in sys.argv[1:] or runnable:
    print(f"\n## {name}\n", flush=True)
    # Each in a process of its own, so that none inherits another's memory or settings.
    if subprocess.run([sys.executable, "-c", f"from benchmarks.{name} import main; main()"], check=False).returncode:
        failed.append(name)
sys.exit(f"\nThese did not finish: {', '.join(failed)}" if failed else 0)
