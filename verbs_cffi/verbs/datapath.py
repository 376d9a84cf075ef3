"""Loads datapath_module.c, a second module in the extension's file. Types: datapath.pyi."""

from importlib.machinery import ExtensionFileLoader, ModuleSpec

from verbs_cffi import _native

_loader = ExtensionFileLoader("verbs_cffi.verbs._datapath", _native.__file__)
_module = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=_loader.path))

Completion, PollError = _module.Completion, _module.PollError
poll, poll_ids = _module.poll, _module.poll_ids
WorkQueue, post_srq_recv = _module.WorkQueue, _module.post_srq_recv
