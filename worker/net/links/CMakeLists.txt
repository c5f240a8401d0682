anyshard_library(links
  SOURCES link_gauge.cc link_monitor.cc prober.cc responder.cc socket.cc
  PUBLIC anyshard_net
  PRIVATE anyshard_ucx)
