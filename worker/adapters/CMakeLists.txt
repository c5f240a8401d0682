anyshard_library(lora
  SOURCES adapter_loader.cc bank.cc factor_reader.cc products.cc sites.cc
  PUBLIC anyshard_adapter anyshard_loader)
