"""This module provides gRPC server reflection, from a descriptor pool of its own.

Reflection must describe KServe's service, which is named inference.GRPCInferenceService. The
tritonclient and kserve packages each put a service of that name in the default pool. If gnnserve
put one there too, whichever package was imported later would fail.
"""

from types import ModuleType

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gnnserve.frontend import kserve
from gnnserve.frontend.kserve import open_inference_pb2
from gnnserve_client.wire import pb


def enable_reflection(server: grpc.aio.Server) -> None:
    """Let clients such as grpcurl list the server's services and fetch their definitions."""
    services = [_file_descriptor(module) for module in (pb, health_pb2, reflection_pb2)]

    # KServe's service is moved into a file of its own, where it gets its standard name.
    kserve_messages = _file_descriptor(open_inference_pb2)
    package, _, name = kserve.SERVICE.partition(".")
    kserve_service = FileDescriptorProto(
        name=f"{package}.proto",
        package=package,
        syntax=kserve_messages.syntax,
        dependency=[kserve_messages.name],
        service=[kserve_messages.service.pop()],
    )
    kserve_service.service[0].name = name

    pool = DescriptorPool()
    for file in (*services, kserve_messages, kserve_service):
        pool.Add(file)
    names = [f"{file.package}.{file.service[0].name}" for file in (*services, kserve_service)]
    reflection.enable_server_reflection(names, server, pool)


def _file_descriptor(module: ModuleType) -> FileDescriptorProto:
    """Return an editable copy of a generated module's file descriptor."""
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
