"""Server reflection, from a descriptor pool of its own.

It must describe a service named inference.GRPCInferenceService. tritonclient and kserve each put
one in the default pool, where a second would stop whichever of us was imported later.
"""

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gnnserve.frontend import kserve
from gnnserve.frontend.kserve import open_inference_pb2
from gnnserve_client.wire import pb


def enable_reflection(server: grpc.aio.Server) -> None:
    *served, messages = (
        FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for module in (pb, health_pb2, reflection_pb2, open_inference_pb2)
    )
    package, _, name = kserve.SERVICE.partition(".")
    alias = FileDescriptorProto(
        name=f"{package}.proto",
        package=package,
        syntax=messages.syntax,
        dependency=[messages.name],
        service=[messages.service.pop()],
    )
    alias.service[0].name = name
    pool = DescriptorPool()
    for file in (*served, messages, alias):
        pool.Add(file)
    names = [f"{file.package}.{file.service[0].name}" for file in (*served, alias)]
    reflection.enable_server_reflection(names, server, pool)
