"""Ways of holding a number in Python: what sets one up, what reads it, and what sets it to `v`."""

PRELUDE = """
import abc, argparse, array, collections, contextlib, contextvars, ctypes, dataclasses, decimal
import enum, fractions, functools, io, itertools, math, operator, os, queue, random, sys, threading
import time, types, typing, weakref
import numpy as np
import cudnnwrap as cw
import layers
from types import SimpleNamespace as Space

class Box:
    shared = 1
    def __init__(self, k=1): self.k = k
    def get(self): return self.k
    @property
    def seen(self): return self.k
    @classmethod
    def of_class(cls): return cls.shared

class Sub(Box): pass
o, d, l, a = Sub(), {"k": 1, "other": 0}, [1, 0], np.array([1.0, 0.0], np.float32)
def first(items): return next(iter(items))
"""

_DATACLASS = "@dataclasses.dataclass({})\nclass C: k: int = 1\nc = C()"
_CELL = "def make():\n k = 1\n def put(v):\n  nonlocal k; k = v\n return {}, put\nget, put = make()"
_LAYER = "class L(layers.Layer):\n def forward(self): return self.k\nc = L(); c.k = 1"

REPLAYED = {
    "global": ("g = 1", "g", "g = v"),
    "global that hides a builtin": ("", "abs(-1)", "abs = lambda _, v=v: v"),
    "global that may be missing": (
        "def get():\n try: return g\n except NameError: return 1",
        "get()",
        "g = v",
    ),
    "cell": (_CELL.format("lambda: k"), "get()", "put(v)"),
    "cell of a new closure": (_CELL.format("lambda: (lambda: k)()"), "get()", "put(v)"),
    "cell in a comprehension": (_CELL.format("lambda: [k for _ in 'a'][0]"), "get()", "put(v)"),
    "attribute": ("", "o.k", "o.k = v"),
    "attribute, set through __dict__": ("", "o.k", "vars(o)['k'] = v"),
    "replaced __dict__": ("", "o.k", "o.__dict__ = {'k': v}"),
    "replaced class": ("", "o.shared", "o.__class__ = type('T', (Box,), {'shared': v})"),
    "replaced base": ("", "o.shared", "Sub.__bases__ = (type('T', (Box,), {'shared': v}),)"),
    "method": ("", "o.get()", "o.k = v"),
    "bound method": ("get = o.get", "get()", "o.k = v"),
    "property": ("", "o.seen", "o.k = v"),
    "class attribute": ("", "o.shared", "Box.shared = v"),
    "class attribute, hidden by a subclass": ("", "o.shared", "Sub.shared = v"),
    "class attribute, hidden by the object": ("", "o.shared", "o.shared = v"),
    "class attribute of a new object": ("", "Sub().shared", "Box.shared = v"),
    "class method": ("", "Sub.of_class()", "Box.shared = v"),
    "through type()": ("", "type(o).shared", "Sub.shared = v"),
    "name of a class": ("Sub.__name__ = 'a'", "len(type(o).__name__)", "Sub.__name__ = 'a' * v"),
    "class as text": ("class C: __module__ = 'm'", "len(repr(C))", "C.__qualname__ = 'a' * v"),
    "module as text": ("class C: __module__ = 'm'", "len(f'{C}')", "C.__module__ = 'a' * v"),
    "function as text": ("def h(): pass", "str(h).index(' at')", "h.__qualname__ = 'a' * v"),
    "attribute of a metaclass": (
        "class M(type): k = 1\nclass C(metaclass=M): pass",
        "C.k",
        "M.k = v",
    ),
    "new property": ("", "o.k", "Sub.k = property(lambda _, v=v: v)"),
    "new special method": ("", "2 if o else 1", "Sub.__bool__ = lambda _, v=v: v % 2 == 0"),
    "patched method": ("", "o.get()", "Box.get = lambda _, v=v: v"),
    "patched method of one object": ("", "o.get()", "o.get = lambda v=v: v"),
    "patched function": ("def get(): return 1", "get()", "get = lambda v=v: v"),
    "patched code": ("get = lambda: 1", "get()", "get.__code__ = eval(f'lambda: {v}').__code__"),
    "patched __call__": (
        "Box.__call__ = lambda _: 1",
        "o()",
        "Box.__call__ = lambda _, v=v: v",
    ),
    "super()": (
        "class C(Box):\n def get(self): return super().get()\nc = C()",
        "c.get()",
        "Box.get = lambda _, v=v: v",
    ),
    "descriptor": (
        "class D:\n def __get__(self, *_): return self.k\nSub.x = e = D(); e.k = 1",
        "o.x",
        "e.k = v",
    ),
    "__getattr__": (
        "class C:\n def __getattr__(self, name): return getattr(o, name)\nc = C()",
        "c.k",
        "o.k = v",
    ),
    "__float__": ("Box.__float__ = lambda self: self.k * 1.0", "math.fabs(o)", "o.k = v"),
    "__array__": (
        "Box.__array__ = lambda self, *_, **__: np.array(self.k, 'f')",
        "cw.tensor(o)",
        "o.k = v",
    ),
    "__array__ of one object": (
        "o.__array__ = lambda *_, **__: np.array(d['k'], 'f')",
        "cw.tensor(o)",
        "d['k'] = v",
    ),
    "method that NumPy calls": ("o.sum = lambda **_: 1", "np.sum(o)", "o.sum = lambda v=v, **_: v"),
    "special method that was None": (
        "Box.__iter__ = None\ndef get():\n try: return first(o)\n except TypeError: return 1",
        "get()",
        "Box.__iter__ = lambda _, v=v: iter([v])",
    ),
    "slot": ("class C: __slots__ = ('k',)\nc = C(); c.k = 1", "c.k", "c.k = v"),
    "slot named as a variable's": (
        "class C: __slots__ = ('_frozen',)\nc = C(); c._frozen = 1",
        "c._frozen",
        "c._frozen = v",
    ),
    "attribute, set in a hot loop": (
        "def put(v):\n for _ in range(99): o.k = v",
        "o.k",
        "put(v)",
    ),
    "empty slot": ("class C: __slots__ = ('k',)\nc = C()", "getattr(c, 'k', 1)", "c.k = v"),
    "default": ("def get(k=1): return k", "get()", "get.__defaults__ = (v,)"),
    "keyword default": ("def get(*, k=1): return k", "get()", "get.__kwdefaults__['k'] = v"),
    "mutable default": ("def get(l=l): return l[0]", "get()", "l[0] = v"),
    "attribute of a function": ("first.k = 1", "first.k", "first.k = v"),
    "new attribute of a function": ("", "getattr(first, 'k', 1)", "first.k = v"),
    "module": ("m = types.ModuleType('m'); m.k = 1", "m.k", "m.k = v"),
    "__getattr__ of a module": (
        "m = types.ModuleType('m'); m.__getattr__ = lambda name: o.k",
        "m.k",
        "o.k = v",
    ),
    "class of a module": (
        "m = types.ModuleType('m'); m.k = 1",
        "m.k",
        "class M(types.ModuleType):\n k = property(lambda _, v=v: v)\n"
        " def __getattr__(self, name): raise AttributeError(name)\nm.__class__ = M",
    ),
    "module in a list": ("l[0] = m = types.ModuleType('m'); m.k = 1", "first(l).k", "m.k = v"),
    "imported inside": (
        "sys.modules[__name__] = m = types.ModuleType('m'); m.k = 1\n"
        "exec(f'def get():\\n from {__name__} import k\\n return k')",
        "get()",
        "m.k = v",
    ),
    "namespace": ("s = Space(k=1)", "s.k", "s.k = v"),
    "namespace as text": ("s = Space(k=1)", "int(repr(s)[-2])", "s.k = v"),
    "namespaces compared": ("s = Space(k=1)", "1 + (s == Space(k=2))", "s.k = v"),
    "argparse": ("s = argparse.Namespace(k=1)", "s.k", "s.k = v"),
    "dataclass": (_DATACLASS.format(""), "c.k", "c.k = v"),
    "dataclass with slots": (_DATACLASS.format("slots=True"), "c.k", "c.k = v"),
    "frozen dataclass": (_DATACLASS.format("frozen=True"), "C(c.k).k", "c = C(v)"),
    "dataclasses compared": (_DATACLASS.format(""), "1 + (c == C(2))", "c.k = v"),
    "dataclasses.replace": (_DATACLASS.format(""), "dataclasses.replace(c).k", "c.k = v"),
    "dataclasses.asdict": (_DATACLASS.format(""), "dataclasses.asdict(c)['k']", "c.k = v"),
    "deepcopy": ("import copy", "copy.deepcopy({0: l})[0][0]", "l[0] = v"),
    "dataclass of tensors": (
        _DATACLASS.format("") + "; c.k = cw.tensor(1.0)",
        "cw.vjp(lambda c: cw.stack([*vars(c).values()]).sum(), c)[0]",
        "c.k = cw.tensor(v * 1.0)",
    ),
    "named tuple": ("P = collections.namedtuple('P', 'k'); p = P(1)", "P(*p).k", "p = P(v)"),
    "typed named tuple": ("class P(typing.NamedTuple): k: list\np = P(l)", "p.k[0]", "l[0] = v"),
    "enum": ("E = enum.Enum('E', list('abcdefghi')); e = E.a", "e.value", "e = E(v)"),
    "enum compared": ("E = enum.IntEnum('E', list('abcdefghi')); e = E.a", "e + E.a", "e = E(v)"),
    "attribute of an enum": ("E = enum.Enum('E', 'a'); E.a.k = 1", "E.a.k", "E.a.k = v"),
    "attribute of a number": ("class N(int): pass\nn = N(); n.k = 1", "n.k", "n.k = v"),
    "getattr": ("name = 'k'", "getattr(o, name)", "o.k = v"),
    "getattr of a computed name": ("", "getattr(o, 'K'.lower())", "o.k = v"),
    "getattr of a computed owner": ("", "getattr(first([o]), 'K'.lower())", "o.k = v"),
    "getattr as an argument": ("p = ['k']", "functools.reduce(getattr, p, o)", "o.k = v"),
    "getattr with a default": ("", "getattr(o, 'late', 1)", "o.late = v"),
    "hasattr": ("", "1 + hasattr(o, 'n2')", "vars(o).clear(); setattr(o, f'n{v}', 0)"),
    "AttributeError": (
        "def get():\n try: return o.late\n except AttributeError: return 1",
        "get()",
        "Box.late = v",
    ),
    "vars": ("", "sum(vars(o).values())", "o.k = v"),
    "__dict__": ("", "o.__dict__['k']", "o.k = v"),
    "format": ("", "int('{0.k}'.format(o))", "o.k = v"),
    "format with a key": ("e = {'a:b': o}", "int('{0[a:b].k}'.format(e))", "o.k = v"),
    "disabled logging": (
        "import logging; log = logging.getLogger('quiet'); log.setLevel('ERROR'); log.debug('')",
        "log.debug('%s', o.k) or o.k",
        "o.k = v",
    ),
    "f-string": ("", "int(f'{o.k:03}')", "o.k = v"),
    "item": ("", "d['k']", "d['k'] = v"),
    "computed item": ("", "d['K'.lower()]", "d['k'] = v"),
    "get": ("", "d.get('late', 1)", "d['late'] = v"),
    "bound get": ("get = d.get", "get('k')", "d['k'] = v"),
    "KeyError": (
        "def get():\n try: return d['late']\n except KeyError: return 1",
        "get()",
        "d['late'] = v",
    ),
    "dict by name and whole": ("", "d['k'] + sum(d.values())", "d['other'] = v"),
    "dict by name and unpacked": ("", "d['k'] + Space(**d).other", "d['other'] = v"),
    "keys of a dict": ("e = {1: 0}", "first(e)", "e.clear(); e[v] = 0"),
    "order of a dict": ("e = dict.fromkeys(range(1, 10))", "[*e][-1]", "e[v] = e.pop(v)"),
    "ordered dict": (
        "e = collections.OrderedDict.fromkeys(range(1, 10))",
        "first(e)",
        "e.move_to_end(v, False)",
    ),
    "default dict": (
        "e = collections.defaultdict(lambda: 1, k=1)",
        "e['k']",
        "e['k'] = v",
    ),
    "factory of a default dict": (
        "e = collections.defaultdict(lambda: 1)\ndef get():\n k = e[0]; e.clear(); return k",
        "get()",
        "e.default_factory = lambda v=v: v",
    ),
    "counter": ("e = collections.Counter(k=1)", "e['k']", "e['k'] = v"),
    "dict with attributes": (
        "class C(dict): __getattr__ = dict.__getitem__\nc = C(k=1)",
        "c.k",
        "c['k'] = v",
    ),
    "chain map": ("e = collections.ChainMap({}, d)", "e['k']", "d['k'] = v"),
    "mapping proxy": ("e = types.MappingProxyType(d)", "e['k']", "d['k'] = v"),
    "view of a dict": ("e = d.values()", "sum(e)", "d['k'] = v"),
    "nested": ("e = {'a': [(o,)]}", "e['a'][0][0].k", "o.k = v"),
    "list": ("", "l[0]", "l[0] = v"),
    "length of a list": ("", "len(l)", "l[:] = [0] * v"),
    "zip and enumerate": ("", "max(n + x for n, (x, _) in enumerate(zip(l, l)))", "l[0] = v"),
    "user list": ("e = collections.UserList(l)", "cw.tensor(e).sum()", "e[0] = v"),
    "deque": ("e = collections.deque([1], 1)", "e[0]", "e.append(v)"),
    "set": ("e = {1}", "min(e)", "e.clear(); e.add(v)"),
    "bytearray": ("e = bytearray([1])", "e[0]", "e[0] = v"),
    "partial": ("get = functools.partial(sum, l)", "get()", "l[0] = v"),
    "keywords of a partial": (
        "get = functools.partial(lambda k: k, k=1)",
        "get()",
        "get.keywords['k'] = v",
    ),
    "itemgetter": ("get = operator.itemgetter('k')", "get(d)", "d['k'] = v"),
    "through a new list": (
        "def fill(out): out.append(o)\ndef get():\n out = []; fill(out); return out[0].k",
        "get()",
        "o.k = v",
    ),
    "through an exception": (
        "def get():\n try: raise KeyError(o)\n except KeyError as e: return e.args[0].k",
        "get()",
        "o.k = v",
    ),
    "generator": ("def each(): yield o", "first(each()).k", "o.k = v"),
    "context manager": (
        "@contextlib.contextmanager\ndef held(): yield o.k\n"
        "def get():\n with held() as k: return k",
        "get()",
        "o.k = v",
    ),
    "context variable": ("c = contextvars.ContextVar('c', default=1)", "c.get()", "c.set(v)"),
    "event": ("e = threading.Event()", "1 + e.is_set()", "e.set() if v % 2 else e.clear()"),
    "environment": (
        "os.environ[__name__] = '1'",
        "int(os.environ[__name__])",
        "os.environ[__name__] = str(v)",
    ),
    "registered class": (
        "class A(abc.ABC): pass",
        "1 + isinstance(o, A)",
        "A.register(Box)",
    ),
    "layer": (_LAYER, "c()", "c.k = v"),
    "layer, past its __setattr__": (_LAYER, "c()", "object.__setattr__(c, 'k', v)"),
    "list in a layer": (_LAYER + "; c.k = l", "c()[0]", "l[0] = v"),
    "inner jit": ("get = cw.jit(lambda: cw.ones(()) * o.k)", "get()", "o.k = v"),
    "grad": ("get = cw.grad(lambda x: x * o.k)", "get(1.0)", "o.k = v"),
    "custom derivative": (
        "op = cw.custom_op(lambda x: x, lambda g, y, x: g * o.k)",
        "cw.grad(op)(1.0)",
        "o.k = v",
    ),
    "tensor": ("t = cw.tensor(1.0)", "t", "t = cw.tensor(v * 1.0)"),
    "variable": ("t = cw.Variable(1.0)", "t", "t.assign(v)"),
    "requires_grad": ("t = cw.Variable(1.0)", "1 + t.requires_grad", "t.requires_grad = v > 4"),
    "frozen": ("t = cw.Variable(1.0)", "1 + t.frozen", "t.frozen = v == 2"),
    "retired": ("t = cw.Variable(1.0)", "1 + t.retired", "t.retired = v == 2"),
    "array": ("", "cw.tensor(a).sum()", "a[0] = v"),
    "element of an array": ("", "a[0]", "a[0] = v"),
    "array in NumPy": ("", "np.sqrt(a * a).max()", "a[0] = v"),
    "np.r_": ("", "np.r_[o.k, 2][0]", "o.k = v"),
    "array both ways": ("", "(cw.ones(2) * a).sum() + sum(a)", "a[0] = v"),
    "array as a condition": ("a = a[:1]", "(cw.ones(1) * a)[0] + (2 if a > 4 else 1)", "a[0] = v"),
    "array beside len": ("def get(f, b): return b[0]", "get(len, a)", "a[0] = v"),
    "view of an array": ("b = a[:1]", "cw.tensor(b)[0]", "a[0] = v"),
    "base of an array": ("b = a[1:]", "b.base[0]", "a[0] = v"),
    "shape of an array": ("b = np.zeros(1)", "b.shape[0]", "b = np.zeros(v)"),
    "array that decides a shape": (
        "n = np.array([1])",
        "cw.repeat(cw.ones(1), n).sum()",
        "n[0] = v",
    ),
    "array as an index": ("n = np.array([1])", "cw.arange(10)[n].sum()", "n[0] = v"),
    "id": ("", "1 + (id(l[0]) == id(o))", "l[0] = o if v % 2 else d"),
    "hash": ("g = 1", "hash((g,)) % 7", "g = v"),
}
"""The guards cover these, so the Python is skipped for as long as nothing changes."""

NEVER_REPLAYED = {
    "random": ("r = random.Random(0)", "r.random()", "r.seed(v)"),
    "random, in Python": ("r = random.Random(0)", "r.randint(1, 9)", "r.seed(v)"),
    "rare draw": ("r = random.Random(0)", "1 + (r.random() < 0.1)", "pass"),
    "random, through map": ("r = random.Random(0)", "first(map(r.uniform, [1], [2]))", "pass"),
    "NumPy's generator": ("r = np.random.default_rng(0)", "r.normal()", "pass"),
    "NumPy's old generator": ("r = np.random.RandomState(0)", "cw.tensor(r.rand(3)).max()", "pass"),
    "new generator": ("g = 1", "np.random.default_rng(g).random()", "g = v"),
    "count": ("c = itertools.count()", "next(c) >= 20", "pass"),
    "bound __next__": ("get = itertools.count().__next__", "get() // 9", "pass"),
    "iterator of a list": ("c = iter([1] * 11 + [2] * 99)", "first(c)", "pass"),
    "generator from outside": ("c = (o.k for _ in range(999))", "next(c)", "o.k = v"),
    "iterator of tensors": ("c = iter([cw.ones(2) * n for n in range(99)])", "next(c)[0]", "pass"),
    "lru_cache": (
        "get = functools.lru_cache(lambda: o.k)",
        "get()",
        "o.k = v; get.cache_clear()",
    ),
    "thread-local": ("c = threading.local(); c.k = 1", "c.k", "c.k = v"),
    "another thread": (
        "def get():\n out = []; t = threading.Thread(target=lambda: out.append(o.k))\n"
        " t.start(); t.join(); return out[0]",
        "get()",
        "o.k = v",
    ),
    "queue": ("c = queue.SimpleQueue()", "c.qsize()", "c.put(v)"),
    "match on a class": (
        "def get():\n match o:\n  case Box(k=k): return k",
        "get()",
        "o.k = v",
    ),
    "class statement": ("g = 1\ndef get():\n class C: k = g\n return C.k", "get()", "g = v"),
    "id of a number": ("g = h = 1000", "1 + (id(g) == id(h))", "h = int('1000') if v % 2 else g"),
    "globals()": ("g = 1", "globals()['g']", "g = v"),
    "__globals__": ("g = 1", "first.__globals__['g']", "g = v"),
    "eval": ("g = 1", "eval('g')", "g = v"),
    "attrgetter": ("get = operator.attrgetter('k')", "get(o)", "o.k = v"),
    "alias of getattr": ("get = getattr", "get(o, 'K'.lower())", "o.k = v"),
    "__getattribute__": ("", "o.__getattribute__('K'.lower())", "o.k = v"),
    "weak reference": ("r = weakref.ref(o)", "r().k", "o.k = v"),
    "weak reference that dies": ("b = Box(); r = weakref.ref(b)", "1 + (r() is None)", "b = None"),
    "np.vectorize": ("get = np.vectorize(lambda z: z * o.k)", "get(1)[()]", "o.k = v"),
    "np.poly1d": ("p = np.poly1d([1.0, 1.0])", "p(2)", "p.coeffs[0] = v"),
    "__array_interface__": (
        "o.__array_interface__ = a.__array_interface__",
        "np.asarray(o).sum()",
        "a[0] = v",
    ),
    "protocol": (
        "@typing.runtime_checkable\nclass P(typing.Protocol):\n def m(self): ...\no.m = first",
        "1 + isinstance(o, P)",
        "o.m = None if v == 2 else first",
    ),
    "weak proxy": ("c = weakref.proxy(o)", "c.k", "o.k = v"),
    "ctypes": ("c = ctypes.c_int(1)", "c.value", "c.value = v"),
    "array.array": ("c = array.array('i', [1])", "c[0]", "c[0] = v"),
    "memoryview": ("b = bytearray([1]); c = memoryview(b)", "c[0]", "b[0] = v"),
    "file": ("c = io.StringIO('1')", "int(c.getvalue())", "c.seek(0); c.write(str(v))"),
    "decimal's context": (
        "c = decimal.Context(1)",
        "len(str(c.divide(1, 3)))",
        "c.prec = v",
    ),
    "object array": ("b = np.array([o])", "b[0].k", "o.k = v"),
    "masked array": ("b = np.ma.array([1, 2], mask=[0, 0])", "b.sum()", "b.mask[0] = v % 2"),
    "record of an array": ("b = np.ones(1, 'i,i'); c = b[0]", "c[0]", "b['f0'] = v"),
    "array as text": ("", "int(('%s' % a)[1])", "a[0] = v"),
    "plan of placeholders": (
        "w = cw.Variable(1.0); p = cw.placeholder(()); plan = cw.compile(p * w)",
        "plan({p: 1.0})",
        "w.assign(v)",
    ),
    "counts in an attribute": ("def get(): o.k += 1; return o.k // 7", "get()", "o.k = v"),
    "counts in a global": ("g = 0\ndef get():\n global g; g += 1; return g", "get()", "g = v"),
    "counts in an array": ("def get(): a[1] += 1; return a[1]", "get()", "a[1] = v"),
    "appends": ("", "l.append(0) or 1", "l.clear()"),
    "pops": ("l *= 99", "l.pop()", "l.append(v)"),
    "sets a computed attribute": (
        "",
        "setattr(o, 'K'.lower(), len(l.append(0) or l)) or 1",
        "pass",
    ),
}
"""Their Python runs at every call."""
