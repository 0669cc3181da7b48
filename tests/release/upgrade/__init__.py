"""What a user of the released version, commit cefabc4, can rely on after an upgrade.

The released code is the reference. It runs from cefabc4.tar.xz on this interpreter, so the tests
need no git history. The archive is the output of:

    git archive cefabc4 llmserve configs | xz -9

The present code is reached only through its command line, its files and its ports. Messages and
help texts may be reworded, so they are not compared.
"""
