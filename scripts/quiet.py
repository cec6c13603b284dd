"""Import this before the model, to silence the warnings of libraries that a script never uses."""

from tokenmill.common.logs import quieten_libraries

quieten_libraries()
