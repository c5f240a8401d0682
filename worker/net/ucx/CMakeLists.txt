anyshard_library(ucx
  SOURCES context.cc interface.cc messenger.cc ports.cc signals.cc
          ucx_collective.cc
  PUBLIC anyshard_base
  PRIVATE ucx::ucp ${CMAKE_DL_LIBS})
