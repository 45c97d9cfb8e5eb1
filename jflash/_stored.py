"""Opens pickles that name a public function or class by a path that it had in a release."""

import sys

from jflash._api import attention, explain, merge, plot, varlen

for _module in (attention, explain, merge, plot, varlen):
    sys.modules[_module.__name__.replace("._api.", "._")] = _module
