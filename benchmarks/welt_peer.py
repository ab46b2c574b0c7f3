"""Prints the byte lengths of WeLT's own words, a line for each text of some files of JSON Lines: MAX_BYTES FILE..."""

import json
import sys

from words_segmentation.pretokenizer import text_to_words

if __name__ == "__main__":
    for path in sys.argv[2:]:
        with open(path, "rb") as lines:
            for line in lines:
                words = text_to_words(json.loads(line)["text"], max_bytes=int(sys.argv[1]))
                print(json.dumps([len(word.encode()) for word in words]))
