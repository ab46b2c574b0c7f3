"""XML in which each <row> element is a record and its attributes are the fields, as in Stack Exchange's dumps."""

from xml.etree import ElementTree

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import Rows
from tokenmill.schemas.errors import InputError


def read_xml(reading: Reading) -> Rows:
    """A row for each <row> element. The selector picks the text, the id and the columns that stages ask for."""
    try:
        for _, element in ElementTree.iterparse(reading.binary()):
            if element.tag == "row":
                reading.selector.note_fields(element.attrib)
                yield reading.selector.row(element.attrib, line=None)
            element.clear()
    except ElementTree.ParseError as error:
        raise InputError(f"{reading.url} is cut off, or is not XML: {error}.") from None


XML = InputFormat(read=read_xml, extensions=(".xml",))
