# Included as "anyshard/v1/NAME.pb.h". Messages are a library of their own, so
# that code which only decides things needs no gRPC.
set(out "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${out}")
file(GLOB protos CONFIGURE_DEPENDS anyshard/v1/*.proto)

foreach(proto IN LISTS protos)
  cmake_path(GET proto STEM name)
  set(stem "${out}/anyshard/v1/${name}")
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc "-I${CMAKE_CURRENT_SOURCE_DIR}" "--cpp_out=${out}"
            "--grpc_out=${out}"
            "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" "${proto}"
    DEPENDS ${protos})
  list(APPEND headers ${stem}.pb.h ${stem}.grpc.pb.h)
  list(APPEND messages ${stem}.pb.cc)
  list(APPEND services ${stem}.grpc.pb.cc)
endforeach()

anyshard_library(messages SOURCES ${messages} PUBLIC protobuf::libprotobuf)
target_include_directories(anyshard_messages SYSTEM PUBLIC "$<BUILD_INTERFACE:${out}>")
target_sources(anyshard_messages PUBLIC FILE_SET HEADERS BASE_DIRS "${out}" FILES ${headers})
anyshard_library(services SOURCES ${services} PUBLIC anyshard_messages gRPC::grpc++)
