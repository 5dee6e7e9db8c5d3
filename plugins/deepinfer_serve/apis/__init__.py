"""The HTTP APIs. Each reads its body into a `Call`: jobs for the engine, and a reply's writer.

Every job is a chat or a completion request, which the core's one parser checks. So a field means
the same in every API, in a batch file, and for every model.
"""
