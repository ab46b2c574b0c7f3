"""The extensions of documentation and code. Such a file is one text."""


def extension_set(extensions: str) -> frozenset[str]:
    """The extensions in a string, which spaces separate."""
    return frozenset(extensions.split())


MARKUP = extension_set(".adoc .asciidoc .htm .html .markdown .md .mdx .org .qmd .rmd .rst .tex")
CODE = extension_set(
    ".asm .bash .bat .c .cc .cjs .clj .cmake .cpp .cs .css .cu .cuh .cxx .dart .el .erl .ex .exs .f90 .fs .go .gradle "
    ".groovy .h .hh .hpp .hs .java .js .jsx .kt .kts .lean .less .lisp .lua .m .mjs .ml .mli .mm .nim .nix .php .pl "
    ".pm .proto .ps1 .py .pyi .pyx .r .rb .rkt .rs .s .scala .scm .scss .sh .sol .sql .svelte .swift .tf .ts .tsx .v "
    ".vb .vue .zig .zsh"
)
SETTINGS = extension_set(".cfg .ini .toml .yaml .yml")
