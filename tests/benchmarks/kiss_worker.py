"""Serves KISS-Matcher over standard input and output, from a Python that it has wheels for."""

import os
import pickle
import sys

import kiss_matcher

replies = os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the library prints as it works
while sys.stdin.buffer.peek(1):
    source, target, voxel = pickle.load(sys.stdin.buffer)
    found = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(voxel)).estimate(source, target)
    pickle.dump((found.rotation.tolist(), found.translation.ravel().tolist()), replies)
    replies.flush()
