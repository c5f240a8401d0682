# Finds the static library of XGrammar, which installs no CMake files of its own,
# and defines XGrammar::xgrammar. XGRAMMAR_ROOT, as a variable of CMake or of the
# environment, names a prefix. Otherwise this is the copy that the scripts build.

file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/../scripts/xgrammar.sh" pinned REGEX "^xgrammar_version=")
string(REPLACE "_version=" "-" pinned "${pinned}")
set(cache "$ENV{XDG_CACHE_HOME}")
if(NOT cache)
  set(cache "$ENV{HOME}/.cache")
endif()
set(prefixes ${XGRAMMAR_ROOT} $ENV{XGRAMMAR_ROOT} "${cache}/anyshard/${pinned}")

# Not cached, so that a build folder follows a new version.
find_library(XGrammar_LIBRARY xgrammar HINTS ${prefixes} PATH_SUFFIXES lib lib64 NO_CACHE)
find_path(XGrammar_INCLUDE_DIR xgrammar/xgrammar.h HINTS ${prefixes} PATH_SUFFIXES include NO_CACHE)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(XGrammar
  REQUIRED_VARS XGrammar_LIBRARY XGrammar_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Run scripts/build, or set XGRAMMAR_ROOT to a prefix with ${pinned}.")

add_library(XGrammar::xgrammar UNKNOWN IMPORTED)
set_target_properties(XGrammar::xgrammar PROPERTIES
  IMPORTED_LOCATION "${XGrammar_LIBRARY}"
  INTERFACE_INCLUDE_DIRECTORIES "${XGrammar_INCLUDE_DIR}"
  INTERFACE_LINK_LIBRARIES Threads::Threads)
set(XGrammar_NOTICE "${XGrammar_INCLUDE_DIR}/../share/doc/xgrammar/copyright")
