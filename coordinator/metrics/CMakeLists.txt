anyshard_library(metrics
  SOURCES catalog.cc metrics.cc report_series.cc vllm_names.cc work_ledger.cc
  PUBLIC anyshard_base anyshard_messages
  PRIVATE anyshard_model anyshard_net prometheus-cpp::core)
