"""Import this before the model, to spare a script's user the warnings of libraries that it does not
use.
"""

from tokenmill.common.logs import quieten_libraries

quieten_libraries()
