"""Guards: the Python values that a trace depended on, and whether they still hold.

A guard is what it is in TorchDynamo: an expression such as `net.training`, with the value that it
had during tracing. While all guards of a trace hold, a call skips the function's Python.

Dynamo interprets the bytecode, and so knows where each value came from. Here CPython runs the
function itself, under `sys.settrace`, and the guards cover all that each line *could* read:

1. `observer` is called before each line runs.
2. `bytecode` tells it the access paths on that line, such as `self.config["width"]`. It builds on
   `instructions`, and on `reflection` for `getattr` and the like.
3. `builder` guards a path that starts at a global at once. The value of a local is not tracked, so
   `x.width` guards the attribute `width` of every reachable object that has one.
4. `objects` finds the reachable objects: it knows what functions, classes and containers hold.
5. `arrays` finds the NumPy arrays that went only into tensor ops, whose elements need no guard.
6. `guard_set` compiles the guards into one function.

There are no graph breaks. On meeting anything that `allowed` does not list, the observer gives up,
and the function is then traced at every call.
"""
