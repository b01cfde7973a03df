"""open_clip's own tokenizer module, run from its installed file without the rest of the package.

`import open_clip.tokenizer` also imports torchvision, timm and transformers, which takes several times as long as
importing torch. The module's classes get this module's name, so they can be pickled.
"""

import sys
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path

package_spec = find_spec("open_clip")
assert package_spec and package_spec.origin
module_spec = spec_from_file_location(__name__, Path(package_spec.origin).with_name("tokenizer.py"))
assert module_spec and module_spec.loader and module_spec.origin
__file__ = module_spec.origin  # CLIP's vocabulary is found relative to it
module_spec.loader.exec_module(sys.modules[__name__])
