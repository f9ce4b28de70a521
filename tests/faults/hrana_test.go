package faults

// Notes written over Hrana: alone, in transactions that span requests, and on streams that are never closed.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/jackc/pgx/v5"
)

const notesSchema = "CREATE TABLE notes (number INTEGER NOT NULL); CREATE INDEX by_number ON notes (number)"

type notes struct {
	t *testing.T
	ledger
}

type hranaConn struct {
	http.Client
	url   string
	baton *string
}

type hranaError struct{ Code, Advice, Message string }

func (e *hranaError) Error() string { return e.Code + ": " + e.Message }

func (h *hranaConn) Close() error {
	h.CloseIdleConnections()
	return nil
}

// execute runs a statement on the stream, and gives the count of its rows.
func (h *hranaConn) execute(sql string, thenClose bool) (int, error) {
	type object = map[string]any
	requests := []object{{"type": "execute", "stmt": object{"sql": sql}}}
	if thenClose {
		requests = append(requests, object{"type": "close"})
	}
	body, _ := json.Marshal(object{"baton": h.baton, "requests": requests})
	reply, err := h.Post(h.url, "application/json", bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	defer reply.Body.Close()
	var told struct {
		hranaError
		Baton   *string
		Results []struct {
			Error    *hranaError
			Response struct{ Result struct{ Rows []any } }
		}
	}
	if err := json.NewDecoder(reply.Body).Decode(&told); err != nil {
		return 0, err
	}
	h.baton = told.Baton
	switch {
	case reply.StatusCode != http.StatusOK:
		return 0, &told.hranaError
	case told.Results[0].Error != nil:
		return 0, told.Results[0].Error
	}
	return len(told.Results[0].Response.Result.Rows), nil
}

func (n *notes) fateOf(err error) fate {
	var told *hranaError
	switch {
	case err == nil:
		return committed
	case !errors.As(err, &told) || told.Advice == "unknown":
		return unknown
	case told.Advice != "retry" && told.Code != "STREAM_EXPIRED":
		n.t.Errorf("Hrana blamed a sound request: %v", err)
	}
	return refused
}

func (n *notes) step(c *client) {
	if c.other == nil {
		url := "http://" + c.node.host + ":8433/db/" + c.database + "/v3/pipeline"
		c.other = &hranaConn{Client: http.Client{Timeout: patience, Transport: &http.Transport{}}, url: url}
	}
	if n.write(c, c.other.(*hranaConn)) != nil {
		c.disconnect()
	}
}

func (n *notes) write(c *client, conn *hranaConn) error {
	number := n.next()
	statements := []string{fmt.Sprintf("INSERT INTO notes VALUES (%d)", number)}
	if c.random.IntN(3) == 0 {
		statements = []string{"BEGIN", statements[0], "COMMIT"}
	}
	for index, sql := range statements {
		_, err := conn.execute(sql, false)
		if told := n.fateOf(err); index == len(statements)-1 {
			n.settle(number, told, c.node)
		}
		if err != nil {
			return err
		}
	}
	found, err := conn.execute(fmt.Sprintf("SELECT 1 FROM notes WHERE number = %d", number), c.random.IntN(2) == 0)
	if n.fateOf(err) == committed && found != 1 {
		n.t.Errorf("%s acknowledged note %d, and then found it %d times", c.node.name, number, found)
	}
	return err
}

func (n *notes) reconcile(ctx context.Context, conn *pgx.Conn) error {
	return n.compareRows(ctx, conn, "SELECT number FROM notes")
}
