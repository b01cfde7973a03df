"""Makes `import loopclip` work in a checkout that is not installed. The package is the folder of this file."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location(__name__, Path(__file__).with_name("__init__.py"))
assert spec and spec.loader
sys.modules[__name__] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
